"""From a product that a softmax feeds to the program that computes it."""
