"""The engine's slots: what each holds, which request gets which, and when to save and restore them."""
