"""The methods that the two papers compare against, and their experiments. The analysis never uses them."""
