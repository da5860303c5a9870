"""The public calls of the data path. They choose between plain samples and samples for editing."""
