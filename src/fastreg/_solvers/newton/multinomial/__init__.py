"""The parts of a Newton step that are specific to the multinomial loss."""
