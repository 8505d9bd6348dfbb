"""What no kernel can express runs on a block of queries at a time, in the user's own operators."""
