"""A language model, its tokenizer, and the device that it runs on."""
