"""Services that know no model: batches, random keys, host buffers, scopes and lazy tensors."""
