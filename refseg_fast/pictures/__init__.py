"""Drawing: masks over images, and matplotlib figures."""
