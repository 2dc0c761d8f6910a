"""Any pipeline of diffusers' that draws or edits, whole, in one stage."""
