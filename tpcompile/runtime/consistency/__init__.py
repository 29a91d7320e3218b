"""Before ranks communicate, they compare on the host what they are about to do."""
