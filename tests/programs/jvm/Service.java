package acme;

import static java.util.concurrent.Executors.newFixedThreadPool;

import com.sun.net.httpserver.HttpServer;
import java.io.FileInputStream;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.Executor;
import java.util.zip.Deflater;

/** Churns its heap and its direct buffers, and has whichever faults are named. */
public class Service {
  static final List<Object> KEPT = new ArrayList<>();
  static final ArrayDeque<ByteBuffer> RECENT = new ArrayDeque<>();
  static final Executor POOL = newFixedThreadPool(200);
  static volatile Object sink;

  static native int tokenize(String text, boolean leaks);

  static native int measure(String text, boolean leaks);

  static native void pin(Object object);

  static void handle(Set<String> faults, int request) throws Exception {
    sink = new byte[32 << 10];
    sink = ByteBuffer.allocateDirect(16 << 10);
    RECENT.add(ByteBuffer.allocateDirect(1024));
    if (RECENT.size() > 20) RECENT.remove();
    String text = "request " + (1_000_000 + request);
    tokenize(text, faults.contains("jni"));
    measure(text, faults.contains("chars"));
    if (faults.contains("buffers")) KEPT.add(ByteBuffer.allocateDirect(4096));
    if (faults.contains("objects")) KEPT.add(new byte[16 << 10]);
    if (faults.contains("deflaters") && request % 20 == 0) KEPT.add(new Deflater());
    if (faults.contains("files") && request % 20 == 0) KEPT.add(new FileInputStream("/dev/null"));
    if (faults.contains("references")) pin(text);
    if (faults.contains("executors") && request % 5 == 0) newFixedThreadPool(1).execute(() -> {});
    if (faults.contains("pool") && request % 25 == 0) POOL.execute(() -> {});
  }

  /** As DJL and onnxruntime load theirs. */
  static void unpackLoadAndDelete(Path library) throws Exception {
    Path copy = Files.createTempDirectory("service").resolve(library.getFileName());
    Files.copy(library, copy, StandardCopyOption.REPLACE_EXISTING);
    System.load(copy.toString());
    Files.delete(copy);
    Files.delete(copy.getParent());
  }

  static void serve(Set<String> faults, int port) throws Exception {
    var server = HttpServer.create(new InetSocketAddress(InetAddress.getLoopbackAddress(), port), 0);
    server.createContext("/", exchange -> {
      try (exchange) {
        String query = exchange.getRequestURI().getQuery();
        handle(query == null ? faults : Set.of(query.split("=")[0]), 1);
        exchange.sendResponseHeaders(204, -1);
      } catch (Exception error) {
        error.printStackTrace();
      }
    });
    server.start();
  }

  public static void main(String[] arguments) throws Exception {
    Set<String> faults = Set.of(arguments);
    unpackLoadAndDelete(Path.of(System.getProperty("library")));
    if (Integer.getInteger("port") != null) {
      serve(faults, Integer.getInteger("port"));
      return;
    }
    // By the clock, so that a busy machine does not bend the rate.
    long began = System.nanoTime();
    for (int request = 0; request < Integer.getInteger("requests", Integer.MAX_VALUE); request++) {
      Thread.sleep(Math.max(0, 2L * request - (System.nanoTime() - began) / 1_000_000));
      handle(faults, request);
    }
  }
}
