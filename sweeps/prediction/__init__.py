"""Peak memory and step time of a layout, from its sizes and a few constants of the hardware."""
