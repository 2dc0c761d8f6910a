"""BAGEL: one transformer with two experts, which writes text and draws by flow matching."""
