"""Reading facts from the host, the device, the model and the dataloader."""
