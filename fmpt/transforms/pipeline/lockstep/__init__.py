"""A pipeline under a script's own loop, which cannot be traced, started again or stopped at the next stage's block.

Every stage runs the whole script on real values. Only a block's own stage runs the block, and tells the others all that
came of it: `turns.py` runs it, `surroundings.py` and `hooks.py` find what it did besides giving its output, and
`gradients.py` makes its backward one exchange too. A weight that is read outside its block is borrowed.

That alone keeps one stage busy at a time. Where `trial.py` shows it to be exact, `overlap.py` puts off the blocks'
calls, and `chains.py` runs them on pieces of the rows, with all stages at work.
"""
