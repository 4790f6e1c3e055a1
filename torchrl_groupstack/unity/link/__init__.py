"""The connection to a Unity player, and the codec of its messages."""
