"""Tools that read and rewrite models, all on one path language."""
