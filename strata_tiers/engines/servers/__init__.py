"""What llama-server and Strata have in common: engines that are HTTP servers, and that save their slots to files."""
