name: auto # chooses for the device, and logs why
