package org.apache.hadoop.fs.local;

import java.io.IOException;
import java.net.URI;
import java.net.URISyntaxException;
import java.nio.file.Files;
import java.nio.file.Paths;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.permission.FsPermission;

/**
 * Sets a mode as Hadoop's native library would. Without that library, a node manager starts chmod
 * for each file of an archive that it unpacks, which takes minutes for a Python environment.
 */
public class QuickLocalFs extends LocalFs {
    QuickLocalFs(URI uri, Configuration conf) throws IOException, URISyntaxException {
        super(uri, conf);
    }

    @Override
    public void setPermission(Path path, FsPermission mode) throws IOException {
        Files.setAttribute(Paths.get(path.toUri().getPath()), "unix:mode", (int) mode.toShort());
    }
}
