"""Every public feature, through each interface, at three sizes and in three dimensions."""
