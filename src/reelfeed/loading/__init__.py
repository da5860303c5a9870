"""From a schedule to tensors: reading ahead, collating, the copy to the device, and the saved state."""
