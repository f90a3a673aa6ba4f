"""How ranks talk: collectives, votes, their order, and what happens when a rank fails."""
