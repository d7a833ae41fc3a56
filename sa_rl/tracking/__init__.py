"""TensorBoard events, tables and figures, from plain numbers."""
