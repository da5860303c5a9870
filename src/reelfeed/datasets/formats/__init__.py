"""One module per dataset layout, each with `recognise(source)` and `read(source)`."""
