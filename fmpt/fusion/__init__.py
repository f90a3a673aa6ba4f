"""An output layer and its loss as one operation, so that the whole logits never exist."""
