"""Where stages run: on Ray, or in this process."""
