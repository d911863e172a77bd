"""The machine and the other ranks: device, launcher, rendezvous, heartbeat and signals."""
