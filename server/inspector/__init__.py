"""What the inspector shows: the turns that were served, and the page that draws them."""
