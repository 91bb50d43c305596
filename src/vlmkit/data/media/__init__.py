"""Images, video and boxes."""
