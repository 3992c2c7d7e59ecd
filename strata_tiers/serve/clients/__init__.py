"""What clients send and get back. Everything here is a pure function of a request or a reply."""
