"""What does the model do? These probes look only at its predictions."""
