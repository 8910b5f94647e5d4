"""A tenant's named folders of text files, and what a prompt takes from them."""
