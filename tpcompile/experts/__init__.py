"""The MLP of a mixture of experts as a few ops, and the routing of tokens between ranks."""
