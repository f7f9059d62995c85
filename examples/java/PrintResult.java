import java.io.IOException;
import sidelight.client.Result;
import sidelight.client.Sidelight;

/** Waits for a task to end, and prints its outcome and its stdout. */
final class PrintResult {
  private PrintResult() {}

  public static void main(String[] args) throws IOException {
    if (args.length != 3) {
      System.err.println("usage: PrintResult URL FRAMEWORK TASK");
      System.exit(2);
    }
    Result result = Sidelight.at(args[0]).build().result(args[1], args[2]).join();
    System.out.println(result.cause());
    System.out.write(result.stdout());
    System.out.flush();
  }
}
