"""Works out which kind of checkpoint a folder or a hub id holds, and opens it."""
