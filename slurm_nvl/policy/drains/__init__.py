"""Taking failed nodes out of service, within the guardrails, and bringing them back."""
