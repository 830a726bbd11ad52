"""The machine under a run: its devices, hosts, memory and signals."""
