"""Tools around the step. They use the rest of fmpt, and nothing else in it uses them."""
