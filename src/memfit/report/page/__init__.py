"""The interactive page. Its script and styles are built from viewer/."""
