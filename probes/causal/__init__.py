"""Which parts does the model need? These probes change a pass, and see what follows."""
