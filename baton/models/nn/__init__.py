"""The torch layers and the VAE that families share."""
