"""How the starter model is made and scored. This is not part of the installed package."""
