"""What the base preset adds to either paper's model. Each part is an option, and is off in other presets."""
