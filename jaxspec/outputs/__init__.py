"""Results, and how terminals, notebooks and plots show them."""
