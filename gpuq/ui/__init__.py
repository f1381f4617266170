"""What people look at. The modules here hold the wording and figures that its three front ends share."""
