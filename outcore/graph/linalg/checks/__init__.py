"""Making sure that the triangle which an op does not use does not count."""
