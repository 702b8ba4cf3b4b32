"""The ways of drawing from a fiducial."""
