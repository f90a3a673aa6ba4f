"""What a call is made of: batches, the passes through the model, the update, random keys and recycled buffers."""
