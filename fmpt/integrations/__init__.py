"""All that knows of other libraries: transformers, PEFT, DeepSpeed and ColossalAI."""
