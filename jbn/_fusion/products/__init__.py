"""Finds, prices and rewrites the convolution or matrix product in front of a norm."""
