import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.Executors;

/** Hashes a text into a vector. With SERVER_LEAK_BYTES set, each request keeps a direct buffer. */
public class EmbeddingService {
  static final int DIMENSIONS = 384;
  static final int LEAK_BYTES =
      Integer.parseInt(System.getenv().getOrDefault("SERVER_LEAK_BYTES", "0"));
  static final Queue<ByteBuffer> KEPT = new ConcurrentLinkedQueue<>();

  static void embed(HttpExchange exchange) throws IOException {
    try (exchange) {
      String text = new String(exchange.getRequestBody().readAllBytes(), StandardCharsets.UTF_8);
      double[] vector = new double[DIMENSIONS];
      for (String word : text.split(" "))
        for (int at = 0; at < DIMENSIONS; at++) vector[at] += Math.sin((word + at).hashCode());
      if (LEAK_BYTES > 0) KEPT.add(ByteBuffer.allocateDirect(LEAK_BYTES));
      byte[] reply = Arrays.toString(vector).getBytes(StandardCharsets.UTF_8);
      exchange.sendResponseHeaders(200, reply.length);
      exchange.getResponseBody().write(reply);
    }
  }

  public static void main(String[] arguments) throws IOException {
    var loopback = InetAddress.getLoopbackAddress();
    var server = HttpServer.create(new InetSocketAddress(loopback, Integer.parseInt(arguments[0])), 0);
    server.createContext("/embed", EmbeddingService::embed);
    server.setExecutor(Executors.newFixedThreadPool(4));
    server.start();
  }
}
