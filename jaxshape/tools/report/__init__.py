"""What jaxshape tells its users, as text and as HTML."""
