"""LTX-2, which makes a picture and its sound together."""
