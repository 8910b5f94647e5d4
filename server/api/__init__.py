"""The three protocols, to and from `Turn`."""
