"""The parts that each preset and task gives to the algorithms, and the command that runs them."""
