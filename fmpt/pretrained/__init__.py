"""A first state's weights: from files, from the model's initialisers, and under PEFT adapters."""
